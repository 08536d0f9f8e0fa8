# Build from the repository's root: docker build -f deploy/Dockerfile -t knnd .
FROM python:3.15-slim
# LightGBM, which tuning uses, needs OpenMP's library.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -r /var/lib/apt/lists/*
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY client /src/client
COPY server /src/server
RUN pip install --no-cache-dir --only-binary :all: --constraint /src/constraints.txt "/src[cluster]"
RUN rm -r /src && useradd --uid 10001 --create-home knnd && install -d -o knnd -m 700 /data /cache
USER 10001
# Kernels are compiled for the CPU that they run on, at first use, and kept under /cache.
ENV KNND_DATA_DIR=/data KNND_HOST=0.0.0.0 KNND_HTTP_PORT=8080 KNND_HEALTH_PORT=50052 NUMBA_CACHE_DIR=/cache/numba MPLCONFIGDIR=/cache/matplotlib
VOLUME ["/data", "/cache"]
EXPOSE 50051 50052 8080
HEALTHCHECK --interval=15s --timeout=10s --start-period=30s CMD ["knnd", "health", "127.0.0.1:50052"]
CMD ["knnd", "serve"]

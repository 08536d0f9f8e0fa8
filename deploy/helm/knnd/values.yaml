# Built from deploy/Dockerfile or deploy/Dockerfile.cuda, and pushed where the cluster can pull it.
image: knnd:latest

# The name of a kubernetes.io/tls secret. With `mutual`, it also holds ca.crt, for client certificates.
tls:
  secret: knnd-tls
  mutual: false

# The name of a secret with the key `token`, and optionally `read-token`.
tokenSecret: knnd-tokens

# Set this to run without TLS or without a token, on a network that you trust.
insecure: false

# One volume holds the models, and compiled kernels in its folder `cache`.
persistence:
  size: 20Gi
  storageClass: ""
  # Replicas and Dask workers share the volume, so they need ReadWriteMany.
  accessMode: ReadWriteOnce
  existingClaim: ""

# Read-only replicas, behind the headless service RELEASE-replicas.
replicas: 0

# Threads that search. 0 follows the CPU limit, or with no limit takes every core of the node.
threads: 0

# GPUs for each pod. They need the CUDA image.
gpus: 0

# The address of a Dask scheduler whose workers run the same image, with the volume at /data.
dask: ""

resources:
  requests:
    cpu: "1"
    memory: 2Gi

extraArgs: []

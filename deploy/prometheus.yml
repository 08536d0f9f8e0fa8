scrape_configs:
  - job_name: knnd
    scrape_interval: 15s
    static_configs:
      - targets: ["knnd:9464"]

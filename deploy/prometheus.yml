# Give the daemon a fixed port with `http_address: 127.0.0.1:9465` in its config, and copy or link
# dashboard.token from its state folder to beside this file.
global:
  scrape_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: muond
    authorization:
      credentials_file: dashboard.token
    static_configs:
      - targets: ["127.0.0.1:9465"]

self-hosted-runner:
  labels: [bonsai2-27b-mlx-v1]

# TF Serving for the export in serving/demo. From the repository's root:
#   docker compose -f examples/serving/compose.yaml up
services:
  policy:
    image: tensorflow/serving:2.21.0
    command:
      - --model_config_file=/config/models.config
      - --enable_batching=true
      - --batching_parameters_file=/config/batching.config
    ports: # On loopback only: TF Serving has no login.
      - 127.0.0.1:8500:8500 # gRPC
      - 127.0.0.1:8501:8501 # REST
    volumes:
      - ${EXPORT_DIR:-../../serving/demo}:/models/demo:ro
      - ./models.config:/config/models.config:ro
      - ./batching.config:/config/batching.config:ro

"""A small server for an export directory, which speaks TF Serving's REST and gRPC."""

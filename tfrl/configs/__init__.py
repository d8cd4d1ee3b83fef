"""Settings: plain, frozen, validated values, free of TensorFlow."""

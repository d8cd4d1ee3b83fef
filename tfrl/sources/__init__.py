"""Where a learner's batches come from: fresh samples, a queue, replay or logs."""

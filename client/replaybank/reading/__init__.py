"""The learner's side: batches that are asked for ahead, and given back."""

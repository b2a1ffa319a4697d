"""The training job. Its launcher side composes the config, and never imports TensorFlow."""

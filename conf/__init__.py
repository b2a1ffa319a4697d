"""The Hydra configs of the training job."""

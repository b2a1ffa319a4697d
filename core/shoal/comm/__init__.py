"""Groups, collectives and schedules. Nothing here imports TensorFlow until it is given a tensor."""

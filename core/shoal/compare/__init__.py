"""`shoal compare`: tables and figures from run folders. It never imports TensorFlow."""

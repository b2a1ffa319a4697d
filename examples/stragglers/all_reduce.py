"""Bare all-reduces that leave out a late worker.

kungfu-run -np 3 python examples/stragglers/all_reduce.py
"""

import time

import tensorflow as tf

from kungfu.tensorflow.ops import all_reduce, current_cluster_size, current_rank, reshape_strategy

x = tf.ones((10, 1), tf.int32)
sums = []
for step in range(10):
    is_slow = current_rank() == current_cluster_size() - 1 and step == 3
    time.sleep(1 if is_slow else 0.02)  # stands for the work of a step
    reshape_strategy(debug=False)
    sums.append(int(all_reduce(x)[0, 0]))
print("contributors:", *sums)  # the same on every worker

"""Images per second in a session, on synthetic data, beside a worker that is 5 times slower.

kungfu-run -np 3 python examples/stragglers/images_per_second.py [--reshape 0]
"""

import argparse
import timeit

import numpy as np
import tensorflow as tf

import shoal
from kungfu.tensorflow.ops import current_cluster_size, current_rank, reshape_strategy
from kungfu.tensorflow.optimizers import SynchronousSGDOptimizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--reshape", type=int, choices=[0, 1], default=1)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--num-iters", type=int, default=3)
parser.add_argument("--num-batches-per-iter", type=int, default=10)
args = parser.parse_args()

v1 = tf.compat.v1
v1.disable_eager_execution()
images = tf.random.uniform((args.batch_size, 32, 32, 3))
labels = tf.random.uniform([args.batch_size], maxval=10, dtype=tf.int32)
features = tf.nn.relu(tf.nn.conv2d(images, v1.get_variable("filters", (5, 5, 3, 32)), 1, "SAME"))
logits = tf.reduce_mean(features, (1, 2)) @ v1.get_variable("kernel", (32, 10))
loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
switch = reshape_strategy(args.reshape)  # before the step is built, which then follows it
train = SynchronousSGDOptimizer(v1.train.GradientDescentOptimizer(0.01)).minimize(loss)

with v1.Session() as session:
    session.run(v1.global_variables_initializer())
    timeit.timeit(lambda: session.run(train), number=3)
    shoal.emulate(slow={"workers": current_cluster_size() - 1, "factor": 5})
    rates = []
    for _ in range(args.num_iters):
        session.run(switch)
        seconds = timeit.timeit(lambda: session.run(train), number=args.num_batches_per_iter)
        rates.append(args.batch_size * args.num_batches_per_iter / seconds)
print(f"images per second on rank {current_rank()}: {np.mean(rates):.0f} +-{np.std(rates):.0f}")

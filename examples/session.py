"""A TensorFlow 1 program: shoal run -n 2 python examples/session.py [ALGORITHM]"""

import sys

import numpy as np
import tensorflow.compat.v1 as tf

import shoal

tf.disable_v2_behavior()
digits = shoal.create("dataset", "mnist_sample")

images = tf.placeholder(tf.float32, [None, 28, 28, 1])
labels = tf.placeholder(tf.int64, [None])
kernel = tf.Variable(tf.random.normal([784, 10], stddev=0.01))
bias = tf.Variable(tf.zeros([10]))
logits = tf.reshape(images, [-1, 784]) @ kernel + bias
loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), labels), tf.float32))

optimizer = tf.train.MomentumOptimizer(0.05, 0.9)
shoal.distribute(optimizer, sys.argv[1] if sys.argv[1:] else "sync_sgd")
train = optimizer.minimize(loss, tf.train.get_or_create_global_step())
average = shoal.average([kernel, bias])

own = np.arange(shoal.rank(), digits.length("train"), shoal.size())
sampler = np.random.default_rng(shoal.rank())
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in range(500):
        x, y = digits.examples("train", sampler.choice(own, 50))
        session.run(train, {images: x, labels: y})
    session.run(average)
    if shoal.rank() == 0:
        x, y = digits.examples("test", np.arange(digits.length("test")))
        print(f"test accuracy: {session.run(accuracy, {images: x, labels: y}):.3f}")

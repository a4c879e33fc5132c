"""A CNN in low-level TensorFlow ops, on one 1-D sequence of 25 values, with no batch axis.

    cnnx export models/signal_cnn.py

The keys of the returned dictionary become the names of the file's three outputs.
"""

import tensorflow as tf

LENGTH, WIDTH, CLASS_COUNT = 25, 5, 5
POOLED_LENGTH = LENGTH - 2 * (
    WIDTH - 1
)  # The convolution and the pool each remove WIDTH - 1 values.


def build():
    kernel = tf.Variable(tf.random.normal([WIDTH, 1, 1], stddev=0.1))
    weights = tf.Variable(tf.random.normal([POOLED_LENGTH, CLASS_COUNT], stddev=0.1))
    bias = tf.Variable(tf.random.normal([CLASS_COUNT], stddev=0.1))

    @tf.function(input_signature=[tf.TensorSpec([LENGTH], name="signal")])
    def network(signal):
        # TensorFlow's 1-D ops take (batch, length, channels).
        x = tf.reshape(signal, [1, LENGTH, 1])
        convolution = tf.sigmoid(tf.nn.conv1d(x, kernel, stride=1, padding="VALID"))
        pooling = tf.nn.max_pool1d(convolution, ksize=WIDTH, strides=1, padding="VALID")
        dense = tf.reshape(pooling, [1, POOLED_LENGTH]) @ weights + bias
        return {
            "convolution": tf.squeeze(convolution),
            "pooling": tf.squeeze(pooling),
            "dense": tf.squeeze(dense),
        }

    return network

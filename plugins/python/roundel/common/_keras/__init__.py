"""Code for Keras's objects on any back end. It imports no Keras, since there are several."""

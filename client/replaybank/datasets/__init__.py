"""Buffers to files and back. h5py, minari and tqdm are imported only when a file or a terminal needs them."""

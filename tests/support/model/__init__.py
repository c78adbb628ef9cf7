"""A slow and obvious model of a buffer, made of lists and dicts, and the means to compare a server with it.

rows, streams, ratio, buffer, ring, queue   the model, which never talks to a server
comparisons                                 assertions that a server's answers agree with it
plain, subject                              a real buffer beside its model
"""

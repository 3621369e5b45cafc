"""What the adapters for hosted chat models share.

An API is an `Encoder`, which writes a request, and a `Decoder`, which reads the answer. Neither does
any I/O: `ChatAdapter` moves the bytes, retries, and mends a request that the provider has rejected.
"""

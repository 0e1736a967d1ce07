"""Decoding images, their colours and boxes, and their digests."""

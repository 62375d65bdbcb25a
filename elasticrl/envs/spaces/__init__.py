"""Observations, actions and masks, as the pool's buffers hold them."""

"""From conversations to tokens, and from sampled turns back to messages."""

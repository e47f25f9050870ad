"""Turns the rows of a source into prompts and examples. Nothing here depends on Lightning.

Prompts and examples take the same steps:

1. `records.py` opens a source and checks its rows. `columns.py` gives their columns roles, by which `schemas.py` reads
   each row into a `Record`.
2. `formatting.py` makes a conversation of the record, applies the templates, and tokenises the prompt.
3. `pools.py` keeps prompts for sampling. `examples.py` adds the replies, which `replies.py` tokenises.
"""

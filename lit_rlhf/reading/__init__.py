"""From files and data sets to conversations, prompts and examples. Nothing here depends on Lightning."""

"""The lowest layer, which every other part uses: errors, options, seeds, text, images and concurrency."""

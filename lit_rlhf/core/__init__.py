"""What every other part uses: errors, options, seeds, text, images and concurrency."""

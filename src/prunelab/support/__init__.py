"""What every layer needs: errors, the console, files, and several processes."""

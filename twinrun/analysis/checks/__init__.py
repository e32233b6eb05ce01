"""What a mean would hide, and what makes runs unfit to be compared."""

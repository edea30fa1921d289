"""Files become samples, and samples become token ids with recorded image places."""

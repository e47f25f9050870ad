"""From files, data sets and streams to rows."""

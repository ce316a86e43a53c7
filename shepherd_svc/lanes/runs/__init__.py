"""One agent at work in one lane: started, metered, watched and judged."""

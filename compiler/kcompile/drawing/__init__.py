"""Pictures of circuits: `boxes` decides what is shown, `layout` where, and `svg` how."""

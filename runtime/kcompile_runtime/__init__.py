"""Everything needed to load compiled rules and train with them."""

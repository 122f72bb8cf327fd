"""From a layer's weights and statistics to its packed weights."""

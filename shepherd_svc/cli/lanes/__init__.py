"""The commands of lanes. Nothing here is imported until one of them is wanted."""

"""Questions about a graph. Apart from dropping dead nodes, nothing here changes one."""

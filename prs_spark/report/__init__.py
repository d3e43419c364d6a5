"""The HTML reports of an evaluation, of quality control and of one sample."""

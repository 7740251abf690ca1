"""What flows through a pipeline: blocks of rows, held column by column."""

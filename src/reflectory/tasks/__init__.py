"""Problems: where they come from, how they are split and how answers are graded."""

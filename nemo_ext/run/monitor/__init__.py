"""Records and displays a run's progress: metrics, the progress bar, dashboards, sample answers and the HTML report."""

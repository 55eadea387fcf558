# Every run writes its curves to metrics.csv. This option adds nothing, and uploads nothing.

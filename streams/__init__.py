"""The engine and its host: Kafka, Faust and Redis checkpoints."""

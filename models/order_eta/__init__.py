"""What `pickup-eta` and `delivery-eta` share: the base task, the predictor, the networks and the trainer."""

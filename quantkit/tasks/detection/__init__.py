"""Object detection: one decoder for each kind of head, and COCO mAP for all of them."""

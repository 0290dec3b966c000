"""Object detection: one decoder for each kind of head, and COCO's mAP for all of them."""

"""Object detection: a decoder for each kind of head, and COCO mAP of boxes, masks and poses."""

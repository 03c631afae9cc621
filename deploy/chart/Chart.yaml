apiVersion: v2
name: palisade
description: A CSI driver for Ceph RBD and CephFS that fences each mount and fails pods over by itself
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
home: https://github.com/palisade-csi/palisade
keywords: [ceph, rbd, cephfs, csi, storage]

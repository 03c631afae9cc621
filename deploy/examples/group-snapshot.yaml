# One instant of all the claims that have the label app=diary, as those of statefulset.yaml do.
# Each claim gets a VolumeSnapshot, which "kubectl get volumesnapshots" lists. Restore them as in snapshot.yaml.
apiVersion: groupsnapshot.storage.k8s.io/v1
kind: VolumeGroupSnapshot
metadata:
  name: diary
spec:
  volumeGroupSnapshotClassName: palisade
  source:
    selector:
      matchLabels: {app: diary}

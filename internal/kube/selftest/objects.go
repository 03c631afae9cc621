package selftest

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The worker pods run "palisade Command STEP DIR SEED".
const (
	Command   = "self-test"
	WriteStep = "write"
	ReadStep  = "read"
)

const (
	mountPath = "/data"
	// pvcSize is enough for XFS, which needs 300 MiB.
	pvcSize = "320Mi"
	// anyGroup lets a pod that is not root write, where no policy has given it an fsGroup.
	anyGroup int64 = 65532
)

// owned makes the test's own pod the owner, so that Kubernetes cleans up after a test that was killed.
func (t *test) owned(name string) metav1.ObjectMeta {
	owner := metav1.OwnerReference{APIVersion: "v1", Kind: "Pod", Name: t.self.Name, UID: t.self.UID}
	return metav1.ObjectMeta{Name: name, OwnerReferences: []metav1.OwnerReference{owner}}
}

func ownedBy(owner *corev1.Pod, object metav1.Object) bool {
	return slices.ContainsFunc(object.GetOwnerReferences(), func(reference metav1.OwnerReference) bool {
		return reference.UID == owner.UID
	})
}

func (t *test) pvc() *corev1.PersistentVolumeClaim {
	return &corev1.PersistentVolumeClaim{
		ObjectMeta: t.owned(t.Pod),
		Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: &t.StorageClass,
			AccessModes:      []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			Resources: corev1.VolumeResourceRequirements{
				Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(pvcSize)},
			},
		},
	}
}

func (t *test) workerName(step string) string { return t.Pod + "-" + step }

// worker takes its image, placement and security settings from the test's own pod, which admission has let in.
func (t *test) worker(step string) *corev1.Pod {
	own := t.self.Spec.DeepCopy()
	container := own.Containers[0]
	security := cmp.Or(own.SecurityContext, &corev1.PodSecurityContext{})
	security.FSGroup = cmp.Or(security.FSGroup, new(anyGroup))
	pvc := &corev1.PersistentVolumeClaimVolumeSource{ClaimName: t.Pod}
	return &corev1.Pod{
		ObjectMeta: t.owned(t.workerName(step)),
		Spec: corev1.PodSpec{
			RestartPolicy:                corev1.RestartPolicyNever,
			AutomountServiceAccountToken: new(false),
			ImagePullSecrets:             own.ImagePullSecrets,
			NodeSelector:                 own.NodeSelector,
			Tolerations:                  own.Tolerations,
			SecurityContext:              security,
			Containers: []corev1.Container{{
				Name:                     step,
				Image:                    container.Image,
				ImagePullPolicy:          container.ImagePullPolicy,
				Args:                     []string{Command, step, mountPath, string(t.self.UID)},
				Resources:                container.Resources,
				SecurityContext:          container.SecurityContext,
				TerminationMessagePolicy: corev1.TerminationMessageFallbackToLogsOnError,
				VolumeMounts:             []corev1.VolumeMount{{Name: "data", MountPath: mountPath}},
			}},
			Volumes: []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: pvc}}},
		},
	}
}

// avoiding keeps a pod off a node.
func avoiding(node string, pod *corev1.Pod) *corev1.Pod {
	elsewhere := corev1.NodeSelectorTerm{MatchFields: []corev1.NodeSelectorRequirement{
		{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpNotIn, Values: []string{node}},
	}}
	pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
			NodeSelectorTerms: []corev1.NodeSelectorTerm{elsewhere},
		},
	}}
	return pod
}

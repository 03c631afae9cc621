package admin_test

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// These tests do what "palisade who", a refusal or the runbook's table "A volume is in use" says, and no more.
// To stop or delete a pod is Detach: the calls that Kubernetes then makes. The commands in the refusals of a
// publish are followed in release_test.go.

var quotedCommand = regexp.MustCompile(`"palisade ([^"]+)"`)

// commandIn returns the arguments of the one command that a text quotes.
func commandIn(t *testing.T, text string) []string {
	t.Helper()
	commands := quotedCommand.FindAllStringSubmatch(text, -1)
	if len(commands) != 1 {
		t.Fatalf("%q quotes %d commands, want one", text, len(commands))
	}
	return strings.Fields(commands[0][1])
}

// follow runs the command that a text quotes, and answers its question.
func follow(t *testing.T, text string) {
	t.Helper()
	call{stdin: "y\n"}.run(t, commandIn(t, text)...).want(0, "Done.")
}

// advice waits for the line under "Next:" that has the phrase.
func advice(t *testing.T, v *harness.Volume, phrase string) (found string) {
	t.Helper()
	harness.Eventually(t, "the advice "+phrase, func() error {
		_, next, _ := strings.Cut(palisade(t, "who", imageName(v)).want(0).stdout, "Next:")
		for found = range strings.Lines(next) {
			if strings.Contains(found, phrase) {
				return nil
			}
		}
		return fmt.Errorf("it is %q", next)
	})
	return found
}

// refusal returns the message of an error that must have that code and those phrases.
func refusal(t *testing.T, err error, code codes.Code, phrases ...string) string {
	t.Helper()
	harness.WantCode(t, err, code, phrases...)
	return status.Convert(err).Message()
}

// written returns a block volume that nobody holds, and the data in its slot 0.
func written(t *testing.T) (*harness.Volume, []byte) {
	t.Helper()
	v := blockVolume(t)
	pod := v.Attach(node1)
	defer pod.Detach()
	return v, pod.Fill(0)
}

func TestAdviceOnALiveHolderAndAReleasedOne(t *testing.T) {
	t.Parallel()
	v := blockVolume(t)
	pod := v.Attach(node1)
	data := pod.Fill(0)
	harness.WantCode(t, v.Publish(node2), codes.FailedPrecondition, "is still being used by node", "stop its pod")
	advice(t, v, `stop its pod on node "node-1"`)
	pod.Detach()
	pod = v.Attach(node2)
	pod.Want(0, data)

	follow(t, advice(t, v, "If that cannot be done"))
	wantFenced(t, pod)
	advice(t, v, `any other node can have the volume: delete its pod on node "node-2"`)
	harness.WantCode(t, v.Publish(node2), codes.FailedPrecondition, "was taken from node", "delete the pod")
	pod.Detach()
	pod = v.Attach(node2) // its successor may be on the same node
	pod.Want(0, data)

	follow(t, advice(t, v, "If that cannot be done"))
	harness.Must(t, v.Unpublish(node2)) // a pod that is deleted with --force is never unstaged
	v.Attach(node1).Want(0, data)
}

// The takeover that this advice also promises is in the fencing suite, as it waits for a watch to lapse.
func TestAdviceOnASilentHolder(t *testing.T) {
	t.Parallel()
	node, restart := extraNode(t)
	v, data := written(t)
	harness.Must(t, errors.Join(v.Publish(node), v.Stage(node), env.StopDriver(harness.Context(t), node)))
	follow(t, advice(t, v, "is silent"))
	v.Attach(node2).Want(0, data)
	restart()
}

func TestAdviceOnOneHolderSparesTheOthers(t *testing.T) {
	t.Parallel()
	v := env.Create(t, harness.Claim{Capability: harness.Block(harness.RWX)})
	first, second := v.Attach(node1), v.Attach(node2)
	follow(t, advice(t, v, `stop its pod on node "node-2"`))
	wantFenced(t, second)
	first.Fill(0)

	second.Detach()
	second = v.Attach(node2)
	follow(t, refusal(t, v.Delete(), codes.FailedPrecondition, `still being used by node "node-1"`))
	wantFenced(t, first)
	second.Fill(0)
}

func TestAdviceOnAnUnconfirmedFence(t *testing.T) {
	t.Parallel()
	v := blockVolume(t)
	pod := v.Attach(node1)
	data := pod.Fill(0)
	controller := lab.Driver{Name: harness.Name("doomed"), Args: []string{"--http-address="}}
	env.Extra(t, controller)
	env.KillAt(t, controller.Name, "fence.noted")
	harness.WantCode(t, v.Via(controller.Name).Unpublish(node1), codes.Unavailable)

	follow(t, advice(t, v, "is not confirmed"))
	if rec := v.Record(); !rec.Settled() {
		t.Fatalf("the fence is still under way: %+v", rec.Holders)
	}
	wantFenced(t, pod)
	v.Attach(node2).Want(0, data)
}

func TestAdviceOnAForeignClient(t *testing.T) {
	t.Parallel()
	v, data := written(t)
	wantRefusedUntil := func(remedy func(advice string)) {
		t.Helper()
		harness.WantCode(t, v.Publish(node2), codes.FailedPrecondition, "which is not Palisade's", "unmap or unlock")
		remedy(advice(t, v, "unmap or unlock the image on host"))
		pod := v.Attach(node2)
		pod.Want(0, data)
		pod.Detach()
	}

	image := openByHand(t, v)
	wantRefusedUntil(func(string) { harness.Must(t, image.Close()) })

	env.Run(t, "rbd", "lock", "add", v.Image(), "backup-job")
	wantRefusedUntil(func(string) { env.Run(t, "rbd", "lock", "rm", v.Image(), "backup-job", v.Locks()[0].Locker) })

	env.Run(t, "rbd", "lock", "add", v.Image(), "lost-host")
	wantRefusedUntil(func(advice string) { follow(t, advice) })
}

func TestAdviceOnALockThatCameBeforeTheMap(t *testing.T) {
	v, data := written(t) // not in parallel, as it pauses every staging on a node
	harness.Must(t, v.Publish(node2))
	reached, resume := env.PauseAt(t, node2, "stage.begun")
	staged := make(chan error, 1)
	go func() { staged <- v.Stage(node2) }()
	reached()
	env.Run(t, "rbd", "lock", "add", v.Image(), "backup-job")
	resume()

	who := []string{"who", imageName(v)}
	if env.Options.Mounter == lab.KRBD {
		who = commandIn(t, refusal(t, <-staged, codes.FailedPrecondition, "another client holds its lock"))
	} else { // librbd waits for the lock until the mapper is ended
		harness.WantCode(t, <-staged, codes.Unavailable, "the holder of the image's lock")
	}
	_, next, _ := strings.Cut(palisade(t, who...).want(0, v.Locks()[0].Address).stdout, "Next:")
	_, next, _ = strings.Cut(next, "is not Palisade's") // the line before it is about the node that waits
	follow(t, next)
	v.Attach(node2).Want(0, data)
}

func TestAdviceToASecondPod(t *testing.T) {
	t.Parallel()
	v := env.Create(t, harness.Claim{Capability: harness.Block(harness.RWOP)})
	data := v.Attach(node1).Fill(0)
	harness.WantCode(t, v.NodePublish(node1, "second"), codes.FailedPrecondition, "it allows one pod, and is published at")
	harness.Must(t, v.NodeUnpublish(node1, "pod"))
	harness.Must(t, v.NodePublish(node1, "second"))
	v.Pod(node1, "second").Want(0, data)

	follow(t, refusal(t, v.NodePublish(node1, "third"), codes.FailedPrecondition, "it allows one pod"))
	v.Attach(node2).Want(0, data)
}

func TestAdviceToANodeThatLostTheVolume(t *testing.T) {
	t.Parallel()
	v := blockVolume(t)
	pod := v.Attach(node1)
	data := pod.Fill(0)
	harness.Must(t, v.Unpublish(node1))
	harness.WantCode(t, v.Stage(node1), codes.FailedPrecondition, "is not published to node", "delete the pod")
	pod.Detach()
	v.Attach(node1).Want(0, data)
}

func TestAdviceOnAnotherAccessMode(t *testing.T) {
	t.Parallel()
	v := blockVolume(t)
	pod, reader := v.Attach(node1), v.As(harness.Block(harness.ROX))
	data := pod.Fill(0)
	harness.WantCode(t, reader.Publish(node1), codes.AlreadyExists, "is already published to node")
	pod.Detach()
	reader.Attach(node1).Want(0, data)
}

func TestAdviceOnAHolderThatDoesNotAnswer(t *testing.T) {
	t.Parallel()
	node, _ := extraNode(t)
	v, data := written(t)
	harness.Must(t, errors.Join(v.Publish(node), v.Stage(node)))
	mapper := stopMapper(t, v, node)
	harness.WantCode(t, v.Expand(128*harness.MiB), codes.Unavailable, "whose client does not answer", "when it is back")
	harness.Must(t, mapper.Signal(syscall.SIGCONT))
	harness.Must(t, v.Expand(128*harness.MiB))

	stopMapper(t, v, node)
	follow(t, refusal(t, v.Expand(192*harness.MiB), codes.Unavailable, "whose client does not answer"))
	harness.Must(t, v.Expand(192*harness.MiB))
	v.Attach(node2).Want(0, data)
}

func TestAdviceOnAHolderThatWillNotLendTheLock(t *testing.T) {
	t.Parallel()
	v := env.Create(t, harness.Claim{
		Capability: harness.Block(harness.RWO), Parameters: map[string]string{"mapOptions": "exclusive"},
	})
	pod := v.Attach(node1)
	data := pod.Fill(0)
	if env.Options.Mounter == lab.KRBD {
		harness.WantCode(t, v.Expand(128*harness.MiB), codes.FailedPrecondition, "will not lend the lock", "stop its pod")
	} else { // the mapper grows the image itself
		harness.Must(t, v.Expand(128*harness.MiB))
	}
	pod.Detach()
	harness.Must(t, v.Expand(128*harness.MiB))
	v.TakeSnapshot()
	v.Attach(node2).Want(0, data)
}

// stageRefusal returns why a reader must wait for a replay. The node says so just before the call's deadline.
func stageRefusal(t *testing.T, v *harness.Volume, node string) (message string) {
	t.Helper()
	patience := time.Second
	harness.Eventually(t, "the refusal", func() error {
		patience *= 2
		_, err := env.NodeService(node).NodeStageVolume(harness.Within(t, patience), &csi.NodeStageVolumeRequest{
			VolumeId: v.ID(), StagingTargetPath: v.StagingPath(node), VolumeCapability: v.Capability,
		})
		if message = status.Convert(err).Message(); !strings.Contains(message, "journal must be replayed first") {
			return fmt.Errorf("got %q", message)
		}
		return nil
	})
	return message
}

func TestAdviceOnAJournalThatAwaitsItsReplay(t *testing.T) {
	t.Parallel()
	replayer, restart := extraNode(t)
	v := env.Create(t, harness.Claim{})
	writer := v.Attach(node1)
	data := writer.Fill(0)
	harness.Must(t, v.Unpublish(node1)) // the fence leaves a journal to replay
	writer.Detach()

	reader := v.As(harness.Filesystem(harness.ROX, "ext4"))
	inTheWay := v.As(harness.Filesystem(harness.ROX, "ext4", "norecovery")).Attach(node1)
	harness.Must(t, errors.Join(reader.Publish(replayer), reader.Publish(node2)))
	if message := stageRefusal(t, reader, replayer); !strings.Contains(message, `node "node-1"`) {
		t.Fatalf("got %q, want it to name the node whose pod must stop", message)
	}
	inTheWay.Detach()

	// The replay goes ahead now, and its node dies in it.
	env.KillAt(t, replayer, "stage.replayed")
	harness.Eventually(t, "the replayer to die", func() error {
		if err := reader.Stage(replayer); status.Code(err) != codes.Unavailable {
			return fmt.Errorf("got %q", status.Convert(err).Message())
		}
		return nil
	})
	follow(t, stageRefusal(t, reader, node2))
	reader.Attach(node2).Want(0, data)
	restart()
}

package kube

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"maps"
	"reflect"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	// repeatAfter is how long the same Event is not sent again.
	repeatAfter  = time.Minute
	eventBacklog = 4096
	eventTimeout = 10 * time.Second
	maxMessage   = 1024
)

// Event becomes a Kubernetes Event on each of the objects that it is about.
type Event struct {
	About   []corev1.ObjectReference
	Warning bool
	Reason  string
	Message string
	// Subject tells apart Events of one reason on one object. Where it is empty, the message does.
	Subject string
}

// Refer returns the references to objects of the core API group.
func Refer[T Object](objects ...T) []corev1.ObjectReference {
	references := make([]corev1.ObjectReference, len(objects))
	for i, object := range objects {
		references[i] = corev1.ObjectReference{
			APIVersion: "v1", Kind: reflect.TypeOf(object).Elem().Name(),
			Namespace: object.GetNamespace(), Name: object.GetName(), UID: object.GetUID(),
		}
	}
	return references
}

// Recorder sends Events in the background. An Event's name derives from its content, so several controllers
// that record the same Event write it once.
type Recorder struct {
	client *Client
	source string
	log    *slog.Logger
	queue  chan *corev1.Event

	mutex  sync.Mutex
	recent map[string]time.Time
}

// NewRecorder returns a recorder that works until ctx ends. Source is shown as the Events' origin.
func NewRecorder(ctx context.Context, client *Client, source string, log *slog.Logger) *Recorder {
	r := &Recorder{
		client: client, source: source, log: log,
		queue: make(chan *corev1.Event, eventBacklog), recent: map[string]time.Time{},
	}
	go r.run(ctx)
	return r
}

// Record never blocks: Events are dropped if the API server cannot keep up.
func (r *Recorder) Record(event Event) {
	now := metav1.Now()
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for _, object := range event.About {
		stored := event.on(object, r.source, now)
		if _, repeated := r.recent[stored.Name]; repeated {
			continue
		}
		select {
		case r.queue <- stored:
			r.recent[stored.Name] = now.Time
		default:
		}
	}
}

func (e Event) on(object corev1.ObjectReference, source string, now metav1.Time) *corev1.Event {
	identity := fmt.Appendln(nil, object.Kind, object.Name, object.UID, e.Reason, cmp.Or(e.Subject, e.Message))
	stored := &corev1.Event{
		InvolvedObject: object, Type: corev1.EventTypeNormal, Reason: e.Reason, Message: e.Message,
		Source: corev1.EventSource{Component: source}, Count: 1, FirstTimestamp: now, LastTimestamp: now,
	}
	stored.Name = fmt.Sprintf("palisade.%.12x", sha256.Sum256(identity))
	stored.Namespace = cmp.Or(object.Namespace, metav1.NamespaceDefault)
	if e.Warning {
		stored.Type = corev1.EventTypeWarning
	}
	if len(e.Message) > maxMessage {
		stored.Message = strings.ToValidUTF8(e.Message[:maxMessage], "")
	}
	return stored
}

func (r *Recorder) run(ctx context.Context) {
	sweep := time.Tick(repeatAfter / 4)
	for {
		select {
		case <-ctx.Done():
			return
		case event := <-r.queue:
			if err := r.client.send(ctx, event); err != nil {
				r.log.Warn("could not record an Event",
					"reason", event.Reason, "object", event.InvolvedObject.Name, "error", err)
			}
		case now := <-sweep:
			r.mutex.Lock()
			maps.DeleteFunc(r.recent, func(_ string, sent time.Time) bool { return now.Sub(sent) >= repeatAfter })
			r.mutex.Unlock()
		}
	}
}

// RecordNow writes an Event before it returns, for a command that is about to exit.
func (c *Client) RecordNow(ctx context.Context, source string, event Event) error {
	now := metav1.Now()
	for _, object := range event.About {
		if err := c.send(ctx, event.on(object, source, now)); err != nil {
			return err
		}
	}
	return nil
}

func (c *Client) send(ctx context.Context, event *corev1.Event) error {
	ctx, cancel := context.WithTimeout(ctx, eventTimeout)
	defer cancel()
	events := c.Events.In(event.Namespace)
	if err := events.Create(ctx, event); !apierrors.IsAlreadyExists(err) {
		return err
	}
	return events.patch(ctx, event.Name, map[string]string{
		"message": event.Message, "lastTimestamp": event.LastTimestamp.UTC().Format(time.RFC3339),
	})
}

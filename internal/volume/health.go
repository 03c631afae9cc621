package volume

// Severity says how bad a condition is, under its CSI name.
type Severity string

// The severities.
const (
	Degraded     Severity = "DEGRADED"
	Inaccessible Severity = "INACCESSIBLE"
	DataLoss     Severity = "DATA_LOSS"
)

// Reason names a condition for programs.
type Reason string

// The conditions that a volume can be in.
const (
	MappingFenced      Reason = "MappingFenced"
	MappingGone        Reason = "MappingGone"
	FenceUnconfirmed   Reason = "FenceUnconfirmed"
	HolderSilent       Reason = "HolderSilent"
	ForeignClient      Reason = "ForeignClient"
	FilesystemReadOnly Reason = "FilesystemReadOnly"
	ImageMissing       Reason = "ImageMissing"
	RecordUnreadable   Reason = "RecordUnreadable"
	CephUnreachable    Reason = "CephUnreachable"
	FilesystemErrors   Reason = "FilesystemErrors"
	GrowthFailed       Reason = "GrowthFailed"
	IOStalled          Reason = "IOStalled"
	PoolFull           Reason = "PoolFull"
	KeyReplaced        Reason = "KeyReplaced"
	KeyGone            Reason = "KeyGone"
	HostBlocklisted    Reason = "HostBlocklisted"
	MDSUnavailable     Reason = "MDSUnavailable"
	// With these two, the record is sound, but this driver may not read it.
	AccessDenied   Reason = "AccessDenied"
	OtherStatePool Reason = "OtherStatePool"
)

// Condition is one thing that is wrong with a volume.
type Condition struct {
	Severity Severity `json:"severity"`
	Reason   Reason   `json:"reason"`
	Message  string   `json:"message"`
}

// Health is all that is wrong with a volume.
type Health []Condition

// Add adds a condition. CSI allows each severity and reason once, so their messages are joined.
func (h *Health) Add(severity Severity, reason Reason, message string) {
	for i, known := range *h {
		if known.Severity == severity && known.Reason == reason {
			(*h)[i].Message += "; " + message
			return
		}
	}
	*h = append(*h, Condition{Severity: severity, Reason: reason, Message: message})
}

// Merge adds each of the other's conditions.
func (h *Health) Merge(other Health) {
	for _, condition := range other {
		h.Add(condition.Severity, condition.Reason, condition.Message)
	}
}

// DeadTargets are the places on a node where pods have a volume that can never work for them again.
type DeadTargets struct {
	Cause string   `json:"cause"`
	Paths []string `json:"paths"`
}

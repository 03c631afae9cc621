// Package chaos moves volumes between nodes by force while it breaks a lab, and then checks what the writers saw.
package chaos

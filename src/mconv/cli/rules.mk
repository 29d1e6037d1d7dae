# Rules for GNU make that convert every model below SRC into the same tree below OUT.
#
#   include $(shell mconv rules)
#   make -j4 convert SRC=models TO=ncnn OUT=build
#   make -j4 check SRC=models TO=ncnn OUT=build
#
# One model's options: $(OUT)/net.param: CONVERT_FLAGS += --precision fp16

SRC ?= models
TO ?= onnx
OUT ?= build
MCONV ?= mconv
CONVERT_FLAGS ?=
CHECK_FLAGS ?=
# Set to 1 to go on where the check cannot decide.
ACCEPT_UNDECIDED ?=
# What must exist before mconv can run.
MCONV_NEEDS ?=

mconv_src := $(patsubst %/,%,$(SRC))
mconv_out := $(patsubst %/,%,$(OUT))
mconv_suffix := $(if $(filter ncnn,$(TO)),.param,$(if $(filter ir,$(TO)),.xml,$(if $(filter onnx,$(TO)),.onnx)))
mconv_sources := $(filter-out $(mconv_out)/%,$(if $(wildcard $(mconv_src)),$(shell \
	find $(mconv_src)/ -name '*.xml' -o -name '*.param' -o -name '*.onnx' | sed 's|//|/|')))
mconv_targets := $(sort $(patsubst $(mconv_src)/%,$(mconv_out)/%$(mconv_suffix),$(basename $(mconv_sources))))
mconv_accept = $(if $(ACCEPT_UNDECIDED),|| test $$? = 4)

.PHONY: convert check mconv-settings
convert: $(mconv_targets) | mconv-settings
check: $(mconv_targets:=.checked) | mconv-settings

mconv-settings:
	$(if $(mconv_suffix),,$(error TO must be onnx, ncnn or ir))
	$(if $(mconv_targets),,$(error there is no model in $(SRC) and outside $(OUT); set SRC))
	$(if $(filter $(words $(mconv_sources)),$(words $(mconv_targets))),,$(error two models in $(SRC) share a name; use mconv batch))

# A result that is not known to be right is removed, or make would take it for up to date.
define mconv_rules
$(mconv_out)/%$(mconv_suffix): $(mconv_src)/%$(1) $$$$(wildcard $(mconv_src)/$$$$*$(2)) | mconv-settings $(MCONV_NEEDS)
	$$(MCONV) convert '$$<' '$$@' $$(CONVERT_FLAGS) $$(mconv_accept) || { rm -f '$$@'; exit 1; }

$(mconv_out)/%$(mconv_suffix).checked: $(mconv_src)/%$(1) $(mconv_out)/%$(mconv_suffix) $$$$(wildcard $(mconv_out)/$$$$*.bin)
	$$(MCONV) check '$$<' '$$(word 2,$$^)' $$(CHECK_FLAGS) $$(mconv_accept)
	@touch '$$@'
endef

.SECONDEXPANSION:
$(eval $(call mconv_rules,.xml,.bin))
$(eval $(call mconv_rules,.param,.bin))
$(eval $(call mconv_rules,.onnx,.onnx.data))

<?xml version="1.0" encoding="UTF-8"?>
<lml:layout xmlns:lml="http://eclipse.org/ptp/lml">
<request>
 <driver name="TORQUE">
  <command name="nodeinfo" exec="touch ran"/>
  <arg attribute="tmpdir" value="made"/>
 </driver>
</request>
<tablelayout id="mine" gid="busy" contenthint="jobs">
 <column cid="1" pos="1" width="0.7" key="step" sorted="desc"/>
 <column cid="2" pos="0" width="0.3" key="owner"><pattern><include regexp="^(a+)+lice$"/></pattern></column>
 <column cid="3" pos="2" key="totalcores" active="false"><pattern><select rel="lt" value="9"/></pattern></column>
 <column cid="4" pos="3" key="status"><pattern><select rel="=" value="RUNNING"/></pattern></column>
 <column cid="5" pos="4" key="unheard_of"/>
</tablelayout>
<nodedisplaylayout id="map" gid="machine">
 <el0 rows="2" cols="wide"><img src="made/logo.png"/><el1 showtitle="true"/></el0>
</nodedisplaylayout>
<splitlayout id="window" divpos="0.4"><left gid="busy"/><right><top gid="machine"/><bottom gid="gone"/></right></splitlayout>
</lml:layout>
